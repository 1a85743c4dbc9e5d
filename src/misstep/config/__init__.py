"""The config file: what it may say (`schema`) and how it is read (`reader`)."""
