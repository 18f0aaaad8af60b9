"""Rankings of fits, and the checks that they are likelihoods of the same thing."""
