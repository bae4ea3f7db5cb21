"""DomainBed's two datasets that are generated from MNIST's digits."""
