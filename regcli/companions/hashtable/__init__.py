"""A bucketed hash table of integer keys, and the slot reservation of xtructure. See docs/hash.md."""

from regcli.companions.hashtable.slots import Reservation, reserve_slots
from regcli.companions.hashtable.table import HashTable, Insertion

__all__ = ["HashTable", "Insertion", "Reservation", "reserve_slots"]
