; Trucks on roads whose lengths are the costs, as in the 2008 planning competition, but with no limit to a load.
(define (domain transport)
  (:requirements :typing :action-costs)
  (:types location locatable - object truck package - locatable)
  (:predicates (road ?from ?to - location) (at ?thing - locatable ?place - location)
               (in ?package - package ?truck - truck))
  (:functions (road-length ?from ?to - location) (total-cost))
  (:action drive
    :parameters (?truck - truck ?from ?to - location)
    :precondition (and (at ?truck ?from) (road ?from ?to))
    :effect (and (not (at ?truck ?from)) (at ?truck ?to) (increase (total-cost) (road-length ?from ?to))))
  (:action pick-up
    :parameters (?truck - truck ?place - location ?package - package)
    :precondition (and (at ?truck ?place) (at ?package ?place))
    :effect (and (not (at ?package ?place)) (in ?package ?truck) (increase (total-cost) 1)))
  (:action drop
    :parameters (?truck - truck ?place - location ?package - package)
    :precondition (and (at ?truck ?place) (in ?package ?truck))
    :effect (and (not (in ?package ?truck)) (at ?package ?place) (increase (total-cost) 1))))
