"""The public entry points. Each checks what the user gave, and hands it to a frontend and the driver."""
