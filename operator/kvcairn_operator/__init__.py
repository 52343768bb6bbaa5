"""The Kubernetes operator. It is private: its interface is the CRDs and the chart.

__main__.py  starts a replica
controller/  what the leader does: reconciling caches, and watching engines
webhook/     the admission webhook, which every replica serves
kube/        the Kubernetes API, leader election and the work queue
decisions/   pure: the next step for a cache, and its status
inject/      pure: what a labelled pod is given
builders/    pure: the objects that a cache needs
resources/   the custom resources, names and settings
"""
