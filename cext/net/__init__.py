"""The steps of HTTP that each request and each chunk takes."""
