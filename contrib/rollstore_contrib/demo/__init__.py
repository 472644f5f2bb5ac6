"""`rollstore demo`: CartPole from collector processes to a learner, with kills on the way."""
