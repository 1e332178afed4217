"""What `savegame run` does in the script's own process. Nothing here imports the code for saving until training starts.

script.py    runs the script as Python would
loops.py     makes its training loops resumable
trainers.py  notices the calls by which it leaves training to a framework
adapters.py  attaches each framework's adapter
importer.py  changes modules as they are imported
stages.py    gives a run's folder to each of those that train
"""
