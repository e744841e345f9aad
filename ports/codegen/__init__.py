"""From a graph to source code: lay out, emit, fold, name and print."""
