"""One file a layout: how its graphs are traced and written."""
