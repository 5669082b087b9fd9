"""`plait report`: one offline page about a run or a simulation."""
