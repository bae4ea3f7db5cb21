"""`dgcli adapt`: fitting a trained model to one site, from its unlabelled images, a few labelled ones, or both."""
