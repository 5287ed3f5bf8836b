"""One module per `data.name`, each defining `read(options) -> Records`."""
