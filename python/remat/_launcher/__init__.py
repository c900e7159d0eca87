"""What `python -m remat` does: it runs a program as Python would, and gives each of its processes the budget."""
