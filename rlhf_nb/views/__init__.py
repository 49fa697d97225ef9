"""Tables, plots and widgets. Each is a view of a plain function."""
