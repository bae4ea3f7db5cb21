"""Makes datasets on disk. Of dgcli it imports only `core` and `dataset`."""
