"""The endpoints. Each is a thin adapter between one API's JSON bodies and a `GenerationJob`."""
