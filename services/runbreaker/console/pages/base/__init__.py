"""What every page is built on: requests, cookies, forms and rendering."""
