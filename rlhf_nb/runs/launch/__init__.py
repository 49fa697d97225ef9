"""Running notebooks through papermill: one, several, or a sweep."""
