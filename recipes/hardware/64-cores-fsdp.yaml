hardware:
  instance: trn2.48xlarge
  nodes: 1
  cores_per_node: 64
  dp_shard: all
