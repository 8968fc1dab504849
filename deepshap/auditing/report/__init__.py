"""The HTML report and the CSV files. A column of the report is added in `columns.py`."""
