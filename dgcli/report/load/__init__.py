"""Reading runs, whichever program wrote them."""
