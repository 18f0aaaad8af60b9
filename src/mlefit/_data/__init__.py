"""Reading the data that users hold into checked 64-bit columns."""
