"""What embed.py and ask.py share: documents to passages, their vectors, the index and the ranking."""
