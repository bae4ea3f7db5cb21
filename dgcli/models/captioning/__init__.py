"""GVRT's sentence generator, its losses and its beam search."""
