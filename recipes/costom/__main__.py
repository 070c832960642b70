from recipes.costom import CoSToMRecipe

if __name__ == "__main__":
    CoSToMRecipe.main()
