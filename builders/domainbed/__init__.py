"""PACS, VLCS, OfficeHome, TerraIncognita and DomainNet, as DomainBed defines them."""
