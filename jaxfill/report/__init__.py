"""One offline page from run folders, with its figures and tables as files beside it."""
