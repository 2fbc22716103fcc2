"""The DSA indexer in bounded memory."""
