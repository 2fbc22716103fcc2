"""`python -m kvplan` is the `planner` command."""

from kvplan.cli import main

if __name__ == "__main__":
    main()
