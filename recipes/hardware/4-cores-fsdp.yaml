hardware:
  instance: trn2.3xlarge
  nodes: 1
  cores_per_node: 4
  dp_shard: all
