"""Images, audio and video: their sizes from headers, and later their decoded content."""
