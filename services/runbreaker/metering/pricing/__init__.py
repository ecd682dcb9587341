"""From tokens to money: price lists, quotes, estimates and bills."""
