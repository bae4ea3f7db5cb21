"""Plumbing shared by the builders and by dgcli: errors, safe files, names, progress and places."""
