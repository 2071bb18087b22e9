"""The product of up to four rows with a matrix of weights, and what a layer has around it."""
