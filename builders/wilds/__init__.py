"""iWildCam, Camelyon17, RxRx1 and FMoW, read from the metadata that WILDS ships."""
