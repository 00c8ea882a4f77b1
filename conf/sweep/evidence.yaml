# @package _global_
# Ratings of claims under strong and thin evidence. It needs data.id, which names the pair.
studies: [evidence]
