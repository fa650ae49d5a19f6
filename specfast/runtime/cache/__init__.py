"""The pools of layers that need less than the whole text: sliding windows and recurrent states.

Each stands beside the `KVPool` and uses its hashes. A prefix is only reused as far as all pools can resume.
"""
