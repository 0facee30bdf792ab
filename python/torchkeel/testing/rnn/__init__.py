"""The reference of the recurrent layers, and inputs for them."""
