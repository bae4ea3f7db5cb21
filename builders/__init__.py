"""Makes datasets on disk and owns their format. Never imports dgcli."""
