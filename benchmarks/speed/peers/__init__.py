"""The same networks and batches in other trainers, each written as its own manual advises."""
