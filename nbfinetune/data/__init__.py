"""From the user's rows to tokens and a loss mask: read, recognise, render, tokenise, store."""
