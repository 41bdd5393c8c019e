hardware:
  instance: trn2.3xlarge
  nodes: 1
  cores_per_node: 1
  dp_shard: 1
