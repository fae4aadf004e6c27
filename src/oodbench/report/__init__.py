"""Tables, plots and the HTML page: how analyses are shown."""
