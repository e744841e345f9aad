"""Python loops over an open length, such as `for t in range(x.shape[1])`.

`steps` gives the model something to iterate over that tells `tracer` of each turn. `rolling` then
replaces the turns by one. A turn far beyond the traced ones cannot differ, since

- the index is a symbol, so that any use of it in Python is seen (`tracer`);
- all else that Python holds is the same after two turns in a row, but for its tensors (`memory`);
- and a list that grows is only appended to and stacked (`lists`).
"""
