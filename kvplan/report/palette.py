"""The colours of pictures and pages. Blue against orange tells two runs apart for colour-blind eyes too."""

PAPER = "#ffffff"
INK = "#1c2330"
MUTED = "#5b6575"
FAINT = "#b9c0cb"
GRID = "#eceef2"

BLUE = "#2b6cd4"
ORANGE = "#e07b22"
TEAL = "#15968a"
VIOLET = "#8458d0"
GREEN = "#1a8544"
AMBER = "#a86a00"
RED = "#d12f3a"

VERDICT_COLOURS = {"safe": GREEN, "survived": AMBER, "degrades": RED, "crashes": RED, "wont-start": RED}
PART_COLOURS = ("#44546f", "#2b6cd5", "#4f9be8", "#17a597", "#9a74dd", "#d99a1f", "#e2683a", "#d9669b")
OTHER_PARTS_COLOUR = "#a9b2c0"
