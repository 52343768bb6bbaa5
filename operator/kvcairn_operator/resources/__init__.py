"""What users and the chart tell the operator.

models.py      CacheCluster and CacheTenant
crds.py        writes their definitions
names.py       names and labels
quantities.py  reads Kubernetes' quantities
settings.py    the operator's settings
"""
