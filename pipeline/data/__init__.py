"""The user's text: any common file, any common row shape, split with no overlap."""
