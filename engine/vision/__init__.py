"""From the pictures in a chat to the vectors that the text model reads in their place."""
