"""Domain generalization: train on some domains, test on an unseen one, and explain why.

The names in `__all__` are the public Python interface, described in docs/python.md. Each is imported on first use, so
that `import dgcli` stays quick.
"""
