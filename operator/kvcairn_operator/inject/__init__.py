"""Pure functions that connect a labelled pod to its cache.

pod.py            what the pod is given
containers.py     which container is the engine
package.py        bringing our package into that
sitecustomize.py  the file that puts it on Python's path there
"""
