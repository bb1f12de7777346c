"""One module for each kind of work. Each times jaxfill through its public API, and names its peers."""
