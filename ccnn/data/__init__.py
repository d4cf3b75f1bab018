"""Panel data: parsing tables and dates, and cutting them into windows."""
