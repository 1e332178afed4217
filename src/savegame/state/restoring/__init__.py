"""From a graph to live objects: a plan that touches nothing, and then its carrying out."""
