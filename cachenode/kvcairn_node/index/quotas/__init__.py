"""What each tenant holds on a node, and may hold.

shares.py     each tenant's quota, guarantee and use
allowance.py  a limit that tenants share, such as on leases
"""
