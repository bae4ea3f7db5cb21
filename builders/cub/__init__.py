"""CUB-DG (Min et al., 2022): the birds of CUB-200-2011, with their captions, in four domains."""
